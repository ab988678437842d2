"""All that goes to trtexec or comes from it: the command, kits and build logs."""
