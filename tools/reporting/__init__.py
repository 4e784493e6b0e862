"""The parts of tools/report.py, in the order it uses them: runs, methods, scores, tables, figures."""
