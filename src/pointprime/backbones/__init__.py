"""Networks that compute features from point clouds."""
