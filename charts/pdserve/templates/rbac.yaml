{{- $name := include "pdserve.name" . }}
{{- $kind := ternary "ClusterRole" "Role" (empty .Values.watchNamespace) -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "pdserve.metadata" . | nindent 2 }}
---
# What the operator may do in the namespaces that it serves.
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "pdserve.globalName" . }}
  {{- with .Values.watchNamespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "pdserve.labels" . | nindent 4 }}
rules:
  - apiGroups: [pdserve.dev]
    resources: [pddeployments]
    verbs: [list, watch]
  - apiGroups: [pdserve.dev]
    resources: [pddeployments/status, pdpools/status]
    verbs: [patch]
  - apiGroups: [pdserve.dev]
    resources: [pddeployments/finalizers] # for owner references that block deletion
    verbs: [update]
  {{- range $group, $resource := dict "pdserve.dev" "pdpools" "apps" "deployments" "" "services" "policy" "poddisruptionbudgets" "networking.k8s.io" "networkpolicies" }}
  - apiGroups: [{{ quote $group }}]
    resources: [{{ $resource }}]
    verbs: [get, list, watch, create, patch, delete]
  {{- end }}
  {{- range $group, $resource := dict "batch" "jobs" "" "persistentvolumeclaims" }}
  - apiGroups: [{{ quote $group }}] # for downloads and model.cache
    resources: [{{ $resource }}]
    verbs: [get, list, watch, create, patch, delete]
  {{- end }}
  - apiGroups: [leaderworkerset.x-k8s.io] # for workers that span nodes
    resources: [leaderworkersets]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [configmaps] # for each revision's pinned weights
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [localsubjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "pdserve.globalName" . }}
  {{- with .Values.watchNamespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "pdserve.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ include "pdserve.globalName" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
# The lease that decides which replica reconciles.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "pdserve.metadata" . | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create] # which RBAC cannot limit by name
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "pdserve.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
