"""Scripts that the tests run as the workers of a job."""
