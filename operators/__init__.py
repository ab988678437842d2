"""What equals what: the graph, and the operators that rebuild a node from others."""
