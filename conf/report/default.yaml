confidence: 0.25
label: null
claims: []
