"""`everlearn bench` and `everlearn profile`: measurements that users can repeat.

An *experiment* is a table whose cells are runs. A *run* teaches one method a data set's tasks with
one seed. A *sweep* carries out an experiment's unfinished runs, and then writes its *report*.
"""
