# A StatefulSet never runs two of its one pod at once, which the database needs.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "lidc.labels" . | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ .Release.Name }}
  # Or an upgrade that mends a wrong value would wait for the broken pod to become ready.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "lidc.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "lidc.labels" . | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: agent
        lidc-agent/values: {{ toJson .Values | sha256sum }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      enableServiceLinks: false
      imagePullSecrets: [{{ range .Values.image.pullSecrets }}{name: {{ quote . }}}, {{ end }}]
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: set-up
          command: [python3, -m, lidc_agent.agent.pod]
          {{- include "lidc.container" . | nindent 10 }}
            - {name: token, mountPath: /token, readOnly: true}
      containers:
        - name: agent
          command: [lidc, agent]
          ports: [{name: lidc, containerPort: 6464}]
          {{- include "lidc.container" . | nindent 10 }}
          # A signed call on the agent's socket: it is answered only if the agent is working.
          startupProbe: {exec: {command: [lidc, peers]}, periodSeconds: 2, timeoutSeconds: 40, failureThreshold: 150}
          readinessProbe: {exec: {command: [lidc, peers]}, periodSeconds: 60, timeoutSeconds: 40}
          livenessProbe: {exec: {command: [lidc, peers]}, periodSeconds: 60, timeoutSeconds: 40}
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: {{ include "lidc.state" . }}}}
        - {name: lake, persistentVolumeClaim: {claimName: {{ include "lidc.lake" . }}}}
        - {name: keys, emptyDir: {medium: Memory}}
        - {name: tmp, emptyDir: {}}
        - {name: token, secret: {secretName: {{ .Release.Name }}-token, optional: true}}
        - name: chart
          configMap:
            name: {{ .Release.Name }}
            items:
              - {key: values.json, path: values.json}
              {{- range $kind := list "apps" "policies" }}
              {{- range $name, $_ := get $.Values $kind }}
              - {key: {{ printf "%s.%s" $kind (sha256sum $name | trunc 16) }}, path: {{ printf "%s/%s.toml" $kind $name | quote }}}
              {{- end }}
              {{- end }}
