output:
  crops: 1
  formats: [asap]
