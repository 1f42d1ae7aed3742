"""detectron2's compiled module, and the operators that it declares."""
