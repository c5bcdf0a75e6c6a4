"""Everything that is particular to Darknet: its cfg, .data and .weights files, its augmentation and its schedules."""
