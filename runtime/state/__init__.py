"""What updates change in a served model, and the lock between them and predictions."""
