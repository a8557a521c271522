"""Self-supervised pretraining objectives. Each is a module that maps a batch to named losses."""
