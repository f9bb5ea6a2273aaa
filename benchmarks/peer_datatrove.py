"""datatrove's four stages of MinHash, with its defaults. It runs in datatrove's own environment.

pip install datatrove==0.10.1 orjson regex spacy tokenizers 'xxhash<4'
python peer_datatrove.py INPUT_FOLDER WORK_FOLDER WORKERS
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter


def main(source: str, folder: str, workers: int) -> None:
    config = minhash.MinhashConfig()
    signatures = f"{folder}/signatures"
    buckets = f"{folder}/buckets"
    removed = f"{folder}/removed"
    writer = JsonlWriter(f"{folder}/kept", compression=None)
    stages = [
        ([JsonlReader(source), minhash.MinhashDedupSignature(signatures, config)], workers),
        ([minhash.MinhashDedupBuckets(signatures, buckets, config=config)], config.num_buckets),
        ([minhash.MinhashDedupCluster(buckets, removed, config)], 1),
        ([JsonlReader(source), minhash.MinhashDedupFilter(removed), writer], workers),
    ]
    for number, (pipeline, tasks) in enumerate(stages):
        logs = f"{folder}/logs/{number}"
        # Forked workers need not import the libraries again.
        LocalPipelineExecutor(
            pipeline, tasks, min(workers, tasks), logging_dir=logs, start_method="fork"
        ).run()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
