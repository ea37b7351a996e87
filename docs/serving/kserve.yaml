# Push the image that either Dockerfile makes, name it below, and `kubectl apply -f` this file.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: minilm
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 4
    containers:
      - name: kserve-container
        image: registry.example/minilm:1
        ports:
          - containerPort: 8000
            protocol: TCP
        readinessProbe:
          httpGet: {path: /v2/health/ready, port: 8000}
        livenessProbe:
          httpGet: {path: /v2/health/live, port: 8000}
          initialDelaySeconds: 30
        resources:
          limits:
            cpu: "4"
            memory: 4Gi
            nvidia.com/gpu: "1"  # Without this line the bundle's CPU target serves.
