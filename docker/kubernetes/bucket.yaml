# The Jobs of jobs.yaml with a bucket in place of volumes: `run.sh bucket.yaml`.
# Set the image names to your registry's, and make the Secret from a file of NAME=VALUE lines:
#   kubectl create secret generic toolkit-bucket --from-env-file bucket.env
# It has INPUT (s3://BUCKET/KEY, with slides/ and labels.csv under it), WORK (s3://BUCKET/KEY),
# and the AWS_* variables for the endpoint, region and credentials.
apiVersion: batch/v1
kind: Job
metadata: {name: embed, labels: {step: embed}}
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  backoffLimitPerIndex: 3
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true}
      containers:
        - name: toolkit
          image: toolkit
          args: [embed, "$(INPUT)/slides", --out, "$(WORK)/features", --shard, "$(JOB_COMPLETION_INDEX)/8", --max-failed, "10"]
          envFrom: [{secretRef: {name: toolkit-bucket}}]
          env:
            - name: JOB_COMPLETION_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
          resources: {limits: {cpu: "16", memory: 32Gi, nvidia.com/gpu: "1", ephemeral-storage: 50Gi}}
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: cluster, labels: {step: cluster}}
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  backoffLimitPerIndex: 3
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true}
      containers:
        - name: toolkit
          image: toolkit:cpu
          args: [cluster, "$(WORK)/features", --out, "$(WORK)/bags", --shard, "$(JOB_COMPLETION_INDEX)/8", --max-failed, "10"]
          envFrom: [{secretRef: {name: toolkit-bucket}}]
          env:
            - name: JOB_COMPLETION_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
          resources: {limits: {cpu: "8", memory: 16Gi, ephemeral-storage: 10Gi}}
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: train, labels: {step: train}}
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true}
      containers:
        - name: toolkit
          image: toolkit:cpu
          args: [train, protomixer, "$(WORK)/bags", --labels, "$(INPUT)/labels.csv", --out, "$(WORK)/run"]
          envFrom: [{secretRef: {name: toolkit-bucket}}]
          resources: {limits: {cpu: "8", memory: 16Gi, ephemeral-storage: 10Gi}}
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: summary, labels: {step: summary}}
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true}
      containers:
        - name: toolkit
          image: toolkit:cpu
          args: [inspect, "$(WORK)/bags"]
          envFrom: [{secretRef: {name: toolkit-bucket}}]
          resources: {limits: {cpu: "8", memory: 16Gi, ephemeral-storage: 10Gi}}
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
