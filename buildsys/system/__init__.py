"""What buildsys needs of the host: files that appear whole, temporary folders, and child processes."""
