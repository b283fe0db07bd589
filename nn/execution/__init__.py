"""Running a graph: checks on its inputs, the lowering, the compiler and prediction."""
