# Nodes join by this name. A node is ready only once it has tried to join, so the name must also
# have the addresses of those that are not.
apiVersion: v1
kind: Service
metadata: {{- include "towpath.metadata" (list . dict) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "towpath.selector" . | nindent 4 }}
  ports:
    - {name: control, port: 7411, targetPort: control}
    - {name: http, port: 7412, targetPort: http}
