"""Running the cases in evals/, and reporting on them."""
