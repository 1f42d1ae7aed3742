"""`surefoot doctor`. Only its child processes import torch, so it outlives a broken one and a GPU fault."""
