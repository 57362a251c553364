{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-jobs
  labels: {{- include "lidc.labels" . | nindent 4 }}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/managed-by: lidc-agent}}
  policyTypes: [Ingress, Egress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-jobs-with-network
  labels: {{- include "lidc.labels" . | nindent 4 }}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/managed-by: lidc-agent, lidc-agent/network: "true"}}
  policyTypes: [Egress]
  egress:
    - to: [{ipBlock: {cidr: 0.0.0.0/0, except: {{ toJson .Values.networkPolicy.closed }}}}]
    - ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]
{{- end }}
