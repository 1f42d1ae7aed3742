"""What else stops the OpenMMLab toolboxes on a current Python and torch."""
