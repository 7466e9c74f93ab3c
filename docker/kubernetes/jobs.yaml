# A Job for each step; run.sh starts them in order. Set the image names to your registry's.
# The claim toolkit-input holds slides/ and labels.csv. toolkit-work must be ReadWriteMany.
# Keep readOnly on the input's claim. On the mount alone it does not stop the kubelet, which would
# give every slide the group fsGroup and make it writable by that group.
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
      securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: toolkit
          image: toolkit
          args: [embed, /input/slides, --out, /work/features, --shard, "$(JOB_COMPLETION_INDEX)/8", --max-failed, "10"]
          env:
            - name: JOB_COMPLETION_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
          resources: {limits: {cpu: "16", memory: 32Gi, nvidia.com/gpu: "1"}}
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: input, mountPath: /input, readOnly: true}
            - {name: work, mountPath: /work}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: input, persistentVolumeClaim: {claimName: toolkit-input, readOnly: true}}
        - {name: work, persistentVolumeClaim: {claimName: toolkit-work}}
        - {name: tmp, emptyDir: {}}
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
      securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: toolkit
          image: toolkit:cpu
          args: [cluster, /work/features, --out, /work/bags, --shard, "$(JOB_COMPLETION_INDEX)/8", --max-failed, "10"]
          env:
            - name: JOB_COMPLETION_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
          resources: {limits: {cpu: "8", memory: 16Gi}}
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: work, persistentVolumeClaim: {claimName: toolkit-work}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train, labels: {step: train}}
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: toolkit
          image: toolkit:cpu
          args: [train, protomixer, /work/bags, --labels, /input/labels.csv, --out, /work/run]
          resources: {limits: {cpu: "8", memory: 16Gi}}
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: input, mountPath: /input, readOnly: true}
            - {name: work, mountPath: /work}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: input, persistentVolumeClaim: {claimName: toolkit-input, readOnly: true}}
        - {name: work, persistentVolumeClaim: {claimName: toolkit-work}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: summary, labels: {step: summary}}
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: toolkit
          image: toolkit:cpu
          args: [inspect, /work/bags]
          resources: {limits: {cpu: "8", memory: 16Gi}}
          securityContext: {readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: work, persistentVolumeClaim: {claimName: toolkit-work}}
        - {name: tmp, emptyDir: {}}
