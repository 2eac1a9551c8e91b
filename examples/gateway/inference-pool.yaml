# Puts the routers of the deployment `demo` behind a Gateway that has the Gateway API's inference extension.
# Install an endpoint picker for this pool first. Change its Service's name and the Gateway's to yours.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: demo
spec:
  # Routers, never workers: only a router speaks the API, and it picks the pair of workers itself.
  selector:
    matchLabels:
      pdserve.dev/deployment: demo
      pdserve.dev/role: router
  targetPorts:
    - number: 8000  # the pods' port, whatever router.service.port is
  endpointPickerRef:
    name: demo-epp
    port: {number: 9002}
    failureMode: FailOpen  # any router can serve any request
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: demo
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}  # not /metrics, which needs no key
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: demo}
      timeouts:
        request: 0s  # no limit, or long streams would be cut
