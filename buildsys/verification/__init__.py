"""What `buildsys verify` does: compare with a reference, and find the first wrong kernel."""
