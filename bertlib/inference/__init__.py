"""Running a finished model: `Predictor`, batching, and the engines."""
