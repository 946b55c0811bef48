"""What the command, the service and `Learner` all call: learn, predict, calibrate and check."""
