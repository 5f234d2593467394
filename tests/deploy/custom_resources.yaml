# The fields that deploy/ uses of each custom resource, written from its project's API types and documentation.
# These are not those projects' schemas. They catch a field that is misspelt, misplaced or of the wrong type.
# A mapping allows only its keys, a list holds its one item's type, and `a|b` is a choice of words.
InferencePool:
  apiVersion: inference.networking.k8s.io/v1
  spec:
    selector: {matchLabels: dict}
    targetPorts: [{number: int}]
    endpointPickerRef: {name: str, port: {number: int}, failureMode: FailOpen|FailClose}

HTTPRoute:
  apiVersion: gateway.networking.k8s.io/v1
  spec:
    parentRefs: [{name: str, namespace: str}]
    hostnames: [str]
    rules:
      - matches: [{path: {type: Exact|PathPrefix, value: str}}]
        backendRefs: [{group: str, kind: str, name: str}]
        timeouts: {request: str}

LeaderWorkerSet:
  apiVersion: leaderworkerset.x-k8s.io/v1
  spec:
    startupPolicy: LeaderCreated|LeaderReady
    rolloutStrategy: {type: RollingUpdate, rollingUpdateConfiguration: {maxSurge: int, maxUnavailable: int}}
    leaderWorkerTemplate: {size: int, restartPolicy: RecreateGroupOnPodRestart, leaderTemplate: dict, workerTemplate: dict}

PodMonitor:
  apiVersion: monitoring.coreos.com/v1
  spec:
    selector: {matchLabels: dict}
    podMetricsEndpoints: [{port: str, path: str, interval: str}]

ScaledObject:
  apiVersion: keda.sh/v1alpha1
  spec:
    scaleTargetRef: {apiVersion: str, kind: str, name: str}
    minReplicaCount: int
    maxReplicaCount: int
    advanced: {horizontalPodAutoscalerConfig: {behavior: dict}}
    triggers:
      - name: str
        type: prometheus
        metadata: {serverAddress: str, query: str, threshold: str, ignoreNullValues: true|false}
