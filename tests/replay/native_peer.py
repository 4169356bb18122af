"""Run by the server's interpreter: reverb's own writers and dataset, with nothing of treekit.

It reads the tables "to ..." into .npz files, and writes steps.npz to the tables "from ...".
"""

import pathlib
import sys

import numpy as np
import reverb

address, folder = sys.argv[1], pathlib.Path(sys.argv[2])
client = reverb.Client(address)
columns = dict(np.load(folder / "steps.npz"))
steps = [dict(zip(columns, step)) for step in zip(*columns.values())]

for name, info in client.server_info().items():
    if name.startswith("to "):
        count = info.current_size
        dataset = reverb.TrajectoryDataset.from_table_signature(address, name, 1, max_samples=count)
        for index, sample in enumerate(dataset.as_numpy_iterator()):
            np.savez(folder / f"{name} {index}.npz", priority=sample.info.priority, **sample.data)

with client.trajectory_writer(len(steps)) as writer:
    # Each column gets chunks of its own length, which items begin and end inside.
    writer.append(steps[0])
    writer.end_episode()
    for position, name in enumerate(columns):
        writer.configure((name,), num_keep_alive_refs=len(steps), max_chunk_length=1 + position % 5)
    for step in steps:
        writer.append(step)
    for table, picks in [
        ("from steps", range(len(steps))),
        ("from sequences", [slice(0, 4), slice(3, 7)]),
        ("from episodes", [slice(0, 5), slice(5, 6), slice(6, None)]),
    ]:
        for priority, pick in enumerate(picks):
            item = {name: column[pick] for name, column in writer.history.items()}
            writer.create_item(table, priority, item)

with client.trajectory_writer(1) as writer:
    writer.append({name: column[2:6] for name, column in columns.items()})
    item = {name: column[-1] for name, column in writer.history.items()}
    writer.create_item("from sequences", 2, item)

with client.writer(4, delta_encoded=True, chunk_length=3) as writer:
    for step in steps[:5]:
        writer.append(step)
    writer.create_item("from sequences", 4, 3)
