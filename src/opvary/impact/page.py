from opvary.impact.report import PAGE_FILE, impact_html

__all__ = ["PAGE_FILE", "impact_html"]
