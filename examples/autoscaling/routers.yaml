# Scales the routers of deployment.yaml by their CPU use. It needs only metrics-server, and goes with either
# of the other autoscalers. The manifest must leave router.replicas out, and request a router's CPU.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: demo-router
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: demo-router}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: ContainerResource
      containerResource:
        name: cpu
        container: router
        target: {type: Utilization, averageUtilization: 60}
