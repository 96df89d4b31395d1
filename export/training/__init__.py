"""`export_training`: a model's loss, its gradients and the optimizer's update as one method."""
