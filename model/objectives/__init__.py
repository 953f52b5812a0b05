"""The training objectives. `objective.py` defines their protocol."""
