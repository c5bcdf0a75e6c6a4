"""What a process needs from its machine: cores, memory, the cache folder, files and text."""
