"""The method of `find`: self-training from a few examples, on scenes full of unlabelled objects like them."""
