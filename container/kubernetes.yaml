# Push the GPU image to your registry and name it below. The claims `slides` and `results` are yours to provide.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gpudcis-kernels
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpudcis
spec:
  replicas: 1  # An output directory has one writer. For more speed, ask for more GPUs.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: gpudcis}
  template:
    metadata:
      labels: {app: gpudcis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gpudcis
          image: gpudcis:gpu
          resources:
            requests: {cpu: "8", memory: 16Gi}
            limits: {cpu: "16", memory: 16Gi, nvidia.com/gpu: "1"}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          readinessProbe:
            exec:
              command: [gpudcis, status, /data/out, --health]
            periodSeconds: 60
            timeoutSeconds: 30
          livenessProbe:
            exec:
              command: [gpudcis, status, /data/out, --liveness]
            initialDelaySeconds: 120
            periodSeconds: 60
            timeoutSeconds: 30
          volumeMounts:
            - {name: slides, mountPath: /data/in, readOnly: true}
            - {name: results, mountPath: /data/out}
            - {name: kernels, mountPath: /cache}
      volumes:
        - name: slides
          persistentVolumeClaim: {claimName: slides, readOnly: true}
        - name: results
          persistentVolumeClaim: {claimName: results}
        - name: kernels
          persistentVolumeClaim: {claimName: gpudcis-kernels}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gpudcis-no-network
spec:
  podSelector:
    matchLabels: {app: gpudcis}
  policyTypes: [Ingress, Egress]
---
# The review application. Create its token with
#   kubectl create secret generic gpudcis-review --from-literal=token="$(openssl rand -hex 24)"
# and reach it with `kubectl port-forward service/gpudcis-review 8765`, or through an HTTPS Ingress.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpudcis-review
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: gpudcis-review}
  template:
    metadata:
      labels: {app: gpudcis-review}
    spec:
      automountServiceAccountToken: false
      affinity:
        podAffinity:  # On the node of the analysis, so that ReadWriteOnce claims can be shared.
          requiredDuringSchedulingIgnoredDuringExecution:
            - labelSelector:
                matchLabels: {app: gpudcis}
              topologyKey: kubernetes.io/hostname
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: review
          image: gpudcis:gpu  # It requests no GPU; the image is already on the node.
          args: [serve, /data/out, --host, 0.0.0.0, --allow-host, gpudcis-review]  # Add the Ingress's host name.
          env:
            - name: GPUDCIS_TOKEN
              valueFrom:
                secretKeyRef: {name: gpudcis-review, key: token}
          ports:
            - {name: http, containerPort: 8765}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            - {name: slides, mountPath: /data/in, readOnly: true}
            - {name: results, mountPath: /data/out}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: slides
          persistentVolumeClaim: {claimName: slides, readOnly: true}
        - name: results
          persistentVolumeClaim: {claimName: results}
        - name: cache
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: gpudcis-review
spec:
  selector: {app: gpudcis-review}
  ports:
    - {name: http, port: 8765, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gpudcis-review
spec:
  podSelector:
    matchLabels: {app: gpudcis-review}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - port: 8765
