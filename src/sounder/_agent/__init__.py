"""A trained agent: acting, saving and exporting."""
