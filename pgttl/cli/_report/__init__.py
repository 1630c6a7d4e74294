"""`pgttl report`: the evidence for an auditor, and the page that shows it."""
