"""What a run trains on: the names of tasks, and the data, simulator and score that each stands for."""
