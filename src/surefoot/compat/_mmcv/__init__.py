"""`mmcv._ext`. Arguments keep the names that mmcv passes them by, and results go in its tensors."""
