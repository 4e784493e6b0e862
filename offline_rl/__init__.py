"""What the scripts need that is not their method: tasks, files, simulators and run directories."""
