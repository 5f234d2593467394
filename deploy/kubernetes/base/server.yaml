apiVersion: v1
kind: Namespace
metadata:
  name: pronk
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pronk
spec:
  # No `replicas`: the autoscaler sets it.
  selector:
    matchLabels: {app.kubernetes.io/name: pronk, app.kubernetes.io/component: server}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}  # so an update needs GPUs for one more replica
  progressDeadlineSeconds: 7800
  template:
    metadata:
      labels: {app.kubernetes.io/name: pronk, app.kubernetes.io/component: server}
    spec:
      nodeSelector:
        nvidia.com/gpu.product: NVIDIA-H200
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 160  # the sleep, the drain, and time to end the ranks
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: pronk
          image: pronk
          args: [--shutdown-timeout=120]
          env:
            - name: PRONK_API_KEY
              valueFrom:
                secretKeyRef: {name: pronk, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: pronk, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "16", memory: 128Gi}
          # Two hours, since the first start downloads the weights.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 1440
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          # A failed engine ends the process by itself. This is for an HTTP process that hangs.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests go on arriving until every balancer has heard that the pod is leaving.
            preStop:
              sleep: {seconds: 10}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache/weights, subPath: weights}
            - {name: cache, mountPath: /cache/kernels, subPath: kernels}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: cache}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: tmp
          emptyDir: {}
---
# Replicas share it, so only the first downloads weights and compiles kernels.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: cache
spec:
  accessModes: [ReadWriteMany]
---
apiVersion: v1
kind: Service
metadata:
  name: pronk
spec:
  selector: {app.kubernetes.io/name: pronk, app.kubernetes.io/component: server}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pronk
spec:
  # Workers too, where a replica has them: evicting one ends its whole replica.
  selector:
    matchLabels: {app.kubernetes.io/name: pronk}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
