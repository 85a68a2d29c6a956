"""What `sweep` is built on: the processes in which trials run, and the folder in which results are kept."""
