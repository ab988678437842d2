"""Layout views: tensors of any rank, held in the rank-4 tensors that DLA computes on."""
