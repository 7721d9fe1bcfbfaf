"""Finding where two traces part, and why. All of it is pure: it is given steps, and reads no file.

steps.py finds the step, dataflow.py the operation, causes/ says why, and jobs.py finds the rank.
"""
