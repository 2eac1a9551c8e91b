{{- $values := .Values.monitoring.podMonitor }}
{{- if $values.enabled }}
{{- $labels := merge (include "pdserve.labels" . | fromYaml) $values.labels | toYaml }}
# The dashboards and alerts select by the labels that these relabelings give.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-deployments
  namespace: {{ quote .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  namespaceSelector:
    {{- if .Values.watchNamespace }}
    matchNames: [{{ quote .Values.watchNamespace }}]
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels:
      pdserve.dev/monitored: "true"
  podMetricsEndpoints:
    {{- range $port := list "http" "prefill" }}
    - port: {{ $port }}
      interval: {{ quote $values.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: pdserve}
        - {action: replace, targetLabel: deployment, sourceLabels: [__meta_kubernetes_pod_label_pdserve_dev_deployment]}
        - {action: replace, targetLabel: revision, sourceLabels: [__meta_kubernetes_pod_label_pdserve_dev_revision]}
        # Not `role`, which one of the router's own metrics has.
        {{- if eq $port "http" }}
        - {action: replace, targetLabel: component, sourceLabels: [__meta_kubernetes_pod_label_pdserve_dev_role]}
        {{- else }}
        - {action: replace, targetLabel: component, replacement: prefill}  # a paired pod's second worker
        {{- end }}
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "pdserve.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "pdserve.selectorLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ quote $values.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: pdserve-operator}
{{- end }}
