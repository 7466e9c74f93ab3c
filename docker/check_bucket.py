"""Runs a recipe that needs only a bucket, on SeaweedFS at the loopback address.

Usage: python check_bucket.py kubernetes|snakemake INPUT

`kubernetes` runs bucket.yaml's arguments. `snakemake` runs its Kubernetes executor against a mock
of the API server, which checks each Job against the schema and runs it in an empty folder.
"""

import base64
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from formats.paths import as_path  # noqa: E402
from tests.object_store import BUCKET, environment, seaweedfs  # noqa: E402

INPUT, WORK = f"s3://{BUCKET}/my input", f"s3://{BUCKET}/work"


def mock_api_server(scratch, pod_variables):
    secret, outcomes = {}, {}

    def run_job(job):
        name, (container,) = job["metadata"]["name"], job["spec"]["template"]["spec"]["containers"]
        (folder := scratch / name).mkdir()
        manifest = scratch / f"{name}.yaml"
        manifest.write_text(json.dumps({"apiVersion": "batch/v1", "kind": "Job", **job}))
        valid = subprocess.run(["kubernetes-validate", "--strict", manifest], stdout=sys.stderr)
        print(container["resources"], file=sys.stderr)
        keys = {v["name"]: v["valueFrom"]["secretKeyRef"]["key"] for v in container["env"]}
        variables = {name: base64.b64decode(secret[key]).decode() for name, key in keys.items()}
        command = container["command"] + container["args"]
        done = subprocess.run(command, cwd=folder, env=pod_variables | variables)
        outcomes[name] = "failed" if valid.returncode or done.returncode else "succeeded"

    class Api(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path.endswith("/secrets"):
                secret.update(body["data"])
            else:
                run_job(body)
            self.answer(body)

        def do_GET(self):
            job = self.path.split("/")[-2]
            self.answer({"status": {outcomes[job]: 1}} if job in outcomes else {"items": []})

        def do_DELETE(self):
            self.answer({})

        def answer(self, body):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    server = ThreadingHTTPServer(("127.0.0.1", 0), Api)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def run_snakemake(scratch):
    # A job would install Snakemake's storage plug-in, which is here already.
    (scratch / "pip").symlink_to(shutil.which("true"))
    path = f"{scratch}:{Path(shutil.which('snakemake')).resolve().parent}:{os.environ['PATH']}"
    pod = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    url = mock_api_server(scratch, pod | {"PATH": path, "AWS_EC2_METADATA_DISABLED": "true"})
    config = {
        "current-context": "mock",
        "contexts": [{"name": "mock", "context": {"cluster": "mock"}}],
        "clusters": [{"name": "mock", "cluster": {"server": url}}],
    }
    (scratch / "kubeconfig").write_text(json.dumps(config))
    (folder := scratch / "workflow").mkdir()
    shutil.copy(HERE / "snakemake" / "Snakefile", folder)
    options = f"""--executor kubernetes --jobs 1 --max-threads 1 --quiet rules
        --default-storage-provider s3 --default-storage-prefix s3://{BUCKET}/snakemake
        --storage-s3-endpoint-url {os.environ["AWS_ENDPOINT_URL"]} --seconds-between-status-checks 1
        --config work={WORK} shards=1 gpus=1"""
    subprocess.run(
        ["snakemake", *options.split(), f"slides={INPUT}/slides", f"labels={INPUT}/labels.csv"],
        cwd=folder,
        env=os.environ | {"KUBECONFIG": str(scratch / "kubeconfig")},
        check=True,
    )


recipe, source = sys.argv[1], Path(sys.argv[2])
with tempfile.TemporaryDirectory() as store, tempfile.TemporaryDirectory() as scratch:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    with seaweedfs(Path(store)) as port:
        os.environ.update(environment(port), AWS_EC2_METADATA_DISABLED="true")
        for file in filter(Path.is_file, source.rglob("*")):
            as_path(f"{INPUT}/{file.relative_to(source)}").write_bytes(file.read_bytes())
        if recipe == "snakemake":
            run_snakemake(Path(scratch))
            subprocess.run(["toolkit", "inspect", f"{WORK}/bags"], check=True)
        else:
            script, jobs = HERE / "run_arguments.py", HERE / "kubernetes" / "bucket.yaml"
            subprocess.run([sys.executable, script, jobs, INPUT, WORK], check=True)
        subprocess.run(["toolkit", "verify", f"{WORK}/run"], check=True)
