"""Back ends, and what they share: Compiler, Module, Evaluator and Executor."""
