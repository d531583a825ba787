{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "towpath.metadata" (list . dict) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "towpath.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "towpath.selector" . | nindent 14 }}
        {{- with .Values.networkPolicy.clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      # Not every network plugin knows ranges.
      ports:
        {{- range list 7411 7413 7414 7415 7416 7417 }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
    {{- /* A rule with an empty list would admit everyone. */}}
    {{- with .Values.networkPolicy.monitors }}
    - from: {{- toYaml . | nindent 8 }}
      ports:
        - {protocol: TCP, port: 7412}
    {{- end }}
{{- end }}
