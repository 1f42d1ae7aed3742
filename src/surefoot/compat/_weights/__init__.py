"""`surefoot import-weights`: from an OpenMMLab checkpoint to a run."""
