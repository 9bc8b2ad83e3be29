"""From flat IR to machine code: printing, assembling, the disk cache and export."""
