# The image of the operator and of routers, built from Dockerfile.operator. Changing it rolls the routers.
image:
  repository: pdserve-operator
  tag: "" # by default, the chart's appVersion; may end in @sha256:DIGEST
  pullPolicy: IfNotPresent

# The default for a deployment's spec.image, built from Dockerfile.worker. Changing it restarts no worker,
# but a release with a new wire version moves workers to it.
workerImage:
  repository: pdserve-worker
  tag: ""

# As [{name: NAME}], for all pods. Each Secret must exist here and in every deployment's namespace.
imagePullSecrets: []

# The one namespace to serve, with rights there alone. Empty: all namespaces.
watchNamespace: ""

crds:
  # Install and upgrade the CRDs. They always outlive the release. False if something else manages them.
  install: true

rbac:
  # Add PDDeployments and PDPools to Kubernetes' own view, edit and admin roles.
  aggregate: true

webhook:
  timeoutSeconds: 10
  certificate:
    # helm: made at install, and kept by upgrades. Not for Argo CD, where each render would make another.
    # certManager: issued and renewed by cert-manager.
    # secret: your own, for RELEASE-operator.NAMESPACE.svc.
    source: helm
    issuerRef: {} # certManager: an issuer that fills in ca.crt; by default, the chart makes one
    secretName: "" # secret: holds tls.crt and tls.key
    caBundle: "" # secret: the PEM of its authority

networkPolicy:
  # NetworkPolicy peers that may scrape workers. That port's other routes need the deployment's secret.
  scrapers:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/name: prometheus

monitoring:
  podMonitor: # needs the Prometheus operator's CRDs
    enabled: false
    interval: 15s
    labels: {} # whatever your Prometheus selects by, such as `release: kube-prometheus-stack`
  alerts: # a PrometheusRule, which needs the same CRDs
    enabled: false
    labels: {}
    disabled: [] # names of alerts to leave out
  dashboards: # ConfigMaps for Grafana's dashboard sidecar
    enabled: true
    namespace: "" # by default, the release's
    labels:
      grafana_dashboard: "1"
    annotations: {}

# The operator's pods. All replicas answer admission, and one of them reconciles.
replicas: 1
resources:
  requests:
    cpu: 100m
    memory: 256Mi
  limits:
    memory: 512Mi
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
