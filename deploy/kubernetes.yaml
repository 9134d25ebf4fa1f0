# What Dagster's chart has no values for. See helm-values.yaml.
apiVersion: v1
kind: ConfigMap
metadata: {name: dds-command}
data:
  dagster-webserver: |
    #!/bin/sh
    exec tini -- dds up --host 0.0.0.0 --port 3000
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: dds-worker}
spec:
  replicas: 2
  selector: {matchLabels: {app: dds-worker}}
  template:
    metadata: {labels: {app: dds-worker}}
    spec:
      # A worker finishes its runs first. Keep this above the longest run.
      terminationGracePeriodSeconds: 21600
      containers:
        - name: worker
          image: dds-pipelines:0.2.0
          args: [dds, worker]
          envFrom: [{secretRef: {name: dds}}]
          volumeMounts: [{name: project, mountPath: /project}]
      volumes:
        - {name: project, persistentVolumeClaim: {claimName: dds-project}}
