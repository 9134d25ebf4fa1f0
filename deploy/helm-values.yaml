# Values for Dagster's Helm chart: one platform pod, and workers that take runs from Redis.
#
# Before installing, build the Dockerfile as dds-pipelines:0.2.0, and create
#   - the secret `dds`, with DDS_DATABASE_URL, DDS_BROKER_URL and your config's variables;
#   - the ReadWriteMany claim `dds-project`, holding a project that user 1000 owns;
#   - the workers and the start command: kubectl apply -f deploy/kubernetes.yaml
#
# The chart always starts `dagster-webserver`, which has no login. So that command is replaced by
# `dds up`, which brings its own daemon, code server and Dagster settings.
# A project runs once at a time, so any rollout needs the old pod gone first: scale the platform to
# zero before an upgrade, a change of these values or a `kubectl rollout restart`.

dagsterWebserver:
  replicaCount: 1
  image: {repository: dds-pipelines, tag: "0.2.0", pullPolicy: IfNotPresent}
  service: {type: ClusterIP, port: 3000}
  checkDbReadyInitContainer: false
  envSecrets: [{name: dds}]
  readinessProbe:
    httpGet: {path: /dds/login, port: 3000}
  volumes:
    - {name: project, persistentVolumeClaim: {claimName: dds-project}}
    - {name: command, configMap: {name: dds-command, defaultMode: 493}}
  volumeMounts:
    - {name: project, mountPath: /project}
    - {name: command, mountPath: /usr/local/bin/dagster-webserver, subPath: dagster-webserver}

dagsterDaemon: {enabled: false}
dagster-user-deployments: {enabled: false, enableSubchart: false}
postgresql: {enabled: false}
telemetry: {enabled: false}
# The platform starts no pods, so it needs no rights in the cluster.
rbacEnabled: false
