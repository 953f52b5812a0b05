"""What a training job reports: to its user, its logs, TensorBoard and a tracker."""
