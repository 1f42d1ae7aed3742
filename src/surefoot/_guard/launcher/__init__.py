"""`surefoot run`: become Python itself, with a `sitecustomize` that starts the guard when torch is imported.

Nothing imitates the interpreter, so arguments, `__main__`, exit codes and signals are Python's own. The
settings travel in the environment, which also takes them to every worker that the script starts.
"""
